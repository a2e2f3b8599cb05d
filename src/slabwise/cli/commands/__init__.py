"""The subcommands of `slabwise`, in a module for each family."""
