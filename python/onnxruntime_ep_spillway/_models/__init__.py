"""From a model's name to generated text: files, graphs, tokenizers and sampling."""
