"""Generates with onnxruntime-genai, through Spillway, from a folder that its builder made with `-e cuda`."""

import argparse
import json

import onnxruntime_genai as og

import onnxruntime_ep_spillway as spillway

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("prompt")
parser.add_argument("--max-tokens", type=int, default=128)
parser.add_argument("--device-expert-bytes", default="auto", help="such as 6GiB or 25%%")
parser.add_argument("--ids", action="store_true", help="print the ids of the prompt and of the reply")
args = parser.parse_args()

og.register_execution_provider_library("CUDAExecutionProvider", spillway.get_library_path())
config = og.Config(args.folder)
entries = spillway.OffloadOptions(device_expert_bytes=args.device_expert_bytes).entries()
config.overlay(json.dumps({"model": {"decoder": {"session_options": entries}}}))
model = og.Model(config)
tokenizer = og.Tokenizer(model)
prompt = tokenizer.encode(args.prompt).tolist()

search = og.GeneratorParams(model)
search.set_search_options(max_length=len(prompt) + args.max_tokens, do_sample=False)
generator = og.Generator(model, search)
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
reply = generator.get_sequence(0).tolist()[len(prompt) :]
print(json.dumps([prompt, reply]) if args.ids else tokenizer.decode(reply))
