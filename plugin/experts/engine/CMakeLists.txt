target_sources(onnxruntime_ep_spillway PRIVATE
  cpu_batch.cc
  device_cache.cc
  gpu_experts.cc
  host_tier.cc
  journal.cc
  miss_server.cc
  offloader.cc
  pinning.cc
  promoter.cc
  streamer.cc
  uploader.cc
)
