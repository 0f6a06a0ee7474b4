"""Back ends, which run a recipe's graphs on a CPU or a GPU."""
