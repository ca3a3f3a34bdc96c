"""Running simulators: timelines, returns and replay buffers from any Gym environment."""
