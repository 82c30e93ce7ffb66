"""Fetches and decodes the images and audio that requests bring."""
