"""A pretraining stream in headrace, torchdata and Grain: its speed, and its time to resume."""
