"""From users' files to batches. Every objective's data takes the same path:

1. `reader` gives a stream of records, or of documents, from files of any format.
2. `encoding` tokenises them, and `token_cache` keeps the result on disk.
3. `split` holds some out, by a hash of the question.
4. `datasets` makes rows of the rest: by `rows` from records or a task's generator, and by `corpus` from documents.
5. `pipeline` shuffles, mixes and batches the rows, with Grain.
"""
