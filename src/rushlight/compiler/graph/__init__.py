"""The first stage: what a program computes. It sees no target, and generates no code."""
