"""The design for wide layers on Hopper: persistent programs around a ring in shared memory."""
