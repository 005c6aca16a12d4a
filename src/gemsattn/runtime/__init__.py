"""The device, its tile tables, and launching. Nothing here knows about attention kernels."""
