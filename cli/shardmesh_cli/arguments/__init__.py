"""From a command line, the environment and a config file to a command's arguments."""
