# Your own network. Further keys (+model.width=64) become its keyword arguments.
name: custom
_target_: null  # a class or function, as my_module.MyNet; it is given `task` if it has that parameter
