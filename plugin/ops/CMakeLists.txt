target_sources(onnxruntime_ep_spillway PRIVATE
  block_quantized_moe.cc
  expert_kernel.cc
  gather_packed.cc
  matmul_packed.cc
  moe_packed.cc
  node.cc
  operators.cc
  packed_contract.cc
  session.cc
)
if(SPILLWAY_CUDA)
  target_sources(onnxruntime_ep_spillway PRIVATE
    attention.cc
    decoder.cc
    elementwise.cc
    experts/gpu_experts.cc
    experts/host_tier.cc
    experts/miss_server.cc
    experts/offloader.cc
    experts/streamer.cc
    experts/uploader.cc
    matmul.cc
    norm.cc
    rearrange.cc
    shape.cc
  )
endif()
