"""The pieces of RL on replies: rollouts, rewards, advantages and policy losses."""
