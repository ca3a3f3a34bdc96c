"""Feature types: how they are described, identified and stored."""
