"""An optimizer whose state lives across host memory and disks."""
