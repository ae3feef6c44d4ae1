"""RL on replies: rollouts, rewards, advantages and policy losses, and the published policy gradients."""
