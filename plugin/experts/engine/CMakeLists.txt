target_sources(onnxruntime_ep_spillway PRIVATE
  cpu_batch.cc
  gpu_experts.cc
  host_tier.cc
  journal.cc
  miss_server.cc
  offloader.cc
  streamer.cc
  uploader.cc
)
