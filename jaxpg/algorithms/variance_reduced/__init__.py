"""Episodic methods: REINFORCE, GPOMDP and their variance-reduced successors."""
