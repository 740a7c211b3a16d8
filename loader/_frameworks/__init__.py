"""Every hook on another library, and all that we know of one."""
