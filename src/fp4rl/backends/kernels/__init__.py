"""The Triton kernels that the GPU backends share. A `Target` says which instructions they may use."""
