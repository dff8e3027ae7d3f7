"""`bioveil bench`: each timing beside its baseline from the same run, on random or drawn inputs."""
