"""Stored responses: what a request names of them, their store, and their routes."""
