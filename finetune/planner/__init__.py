"""The memory planner, which predicts what a run needs and chooses the fastest settings that fit."""
