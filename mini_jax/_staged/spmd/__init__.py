"""Programs written for one device's block, and changes of how arrays lie on a mesh."""
