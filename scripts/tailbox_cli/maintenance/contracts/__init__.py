"""Contracts: what a consumer expects of its events, checked against real ones or exported as AsyncAPI."""
