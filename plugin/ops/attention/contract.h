// What the contracts of the attention operators share.
#pragma once

#include "cuda/attention/attention.h"
#include "ops/contract/toolkit.h"

namespace spillway::ops {

// Each of `firsts` comes with the input after it.
void require_pairs(const Node& node, std::initializer_list<int> firsts);

int head_count(const Node& node, const char* name);
// The type, `heads_name` and kv_num_heads or as many, `scale`, `softcap` and `local_window_size`.
cuda::Attention read_attention(const Node& node, const char* heads_name = "num_heads");
// The attributes of the QK norm and of the rotation.
void read_preparation(const Node& node, cuda::Attention& p);
// `type` is the cache's, and `nibbles` says that it holds int4.
cuda::Quantization read_quantization(const Node& node, DType type, bool nibbles, int key_scale_input);

// Negative where the graph does not say.
int64_t declared(const Node& node, int input, int axis);
int check_head_size(int64_t size, const cuda::Attention& p);
void check_latent_sizes(int64_t key_size, int64_t value_size);
void check_pairs(int64_t pairs);

// The inputs 0 to 2, which are [outer..., heads x head size] or packed in the first.
void bind_new_tokens(Context& context, cuda::Attention& p, const Shape& outer);
void bind_norms(Context& context, cuda::Attention& p, int query_input);
void bind_rotary(Context& context, cuda::Attention& p, int cos_input);
void bind_scales(Context& context, cuda::Attention& p, int key_input);
// The values' pages follow the keys'. `return_pages` gives both as the outputs 1 and 2.
void bind_pages(Context& context, cuda::Attention& p, int keys_input, int table_input, int slots_input);
void return_pages(Context& context, int keys_input);
// A tensor of up to four axes that broadcasts to [batch, heads, tokens, its own width].
cuda::Bias bind_bias(const Tensor& tensor, const char* name, const cuda::Attention& p, int64_t tokens);

// Sets what has a default, and says whether there is any query.
bool complete(cuda::Attention& p, Context& context);
void run_attention(cuda::Attention p, Context& context);
void run_attention(cuda::Attention p, bool tf32, Context& context);  // also in float32

}  // namespace spillway::ops
