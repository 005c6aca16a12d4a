"""One description of a call, and all that happens between it and a launch."""
