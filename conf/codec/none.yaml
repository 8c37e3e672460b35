# Updates are clipped and sent as they are.
name: none
