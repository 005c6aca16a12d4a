"""The front doors. They only translate their arguments into `FwdParams`."""
