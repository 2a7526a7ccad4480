// Every function of libcudnn.so.9 that the back end calls.

LOCKSTEP_SYMBOL(cudnnGetVersion)
LOCKSTEP_SYMBOL(cudnnGetErrorString)
LOCKSTEP_SYMBOL(cudnnGetLastErrorString)
LOCKSTEP_SYMBOL(cudnnCreate)
LOCKSTEP_SYMBOL(cudnnDestroy)
LOCKSTEP_SYMBOL(cudnnSetStream)
LOCKSTEP_SYMBOL(cudnnBackendCreateDescriptor)
LOCKSTEP_SYMBOL(cudnnBackendDestroyDescriptor)
LOCKSTEP_SYMBOL(cudnnBackendSetAttribute)
LOCKSTEP_SYMBOL(cudnnBackendGetAttribute)
LOCKSTEP_SYMBOL(cudnnBackendFinalize)
LOCKSTEP_SYMBOL(cudnnBackendExecute)
