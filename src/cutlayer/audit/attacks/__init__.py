"""The attacks. Their code is handed only what was transmitted, and the public model."""
