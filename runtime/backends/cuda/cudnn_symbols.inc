// The functions of libcudnn.so.9 that the back end calls itself. cuDNN's front end finds its own.
LOCKSTEP_SYMBOL(cudnnGetVersion)
LOCKSTEP_SYMBOL(cudnnGetErrorString)
LOCKSTEP_SYMBOL(cudnnCreate)
LOCKSTEP_SYMBOL(cudnnDestroy)
LOCKSTEP_SYMBOL(cudnnSetStream)
