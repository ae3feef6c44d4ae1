"""Reading users' files, and turning examples into batches."""
