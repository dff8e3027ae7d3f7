"""Palm sets: their layouts, their split into clients, and a drawn stand-in."""
