"""Small programs recorded on a real GPU, to which the kernel rules are held."""
