"""`octavo tune`: tries settings on real servers, under the user's load."""
