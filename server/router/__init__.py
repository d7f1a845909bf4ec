"""`ascua router`: one address in front of many replicas."""
