//! Every NVML call.
