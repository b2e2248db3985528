"""Gives a session the plugin's schemas of the packed operators in com.microsoft, if its model needs them.

Runtimes lack these schemas or have narrower ones. But a session that is given any schema of that domain
cannot optimize a model that does not import it, and a plugin must name its schemas before the model is known.
So a session is tried without them, and once more with them if the runtime turns down a packed node.
"""

import functools
import re
from typing import Any

_PACKED = re.compile(r"\b(Gather|MatMul|MoE)Packed\b")
_FUSION_KEY = "ep.spillway.fuse_transformer"
_INVALID_MODEL = re.compile(r"INVALID_GRAPH|is not a registered function/op|Type Error|InferenceError")


def _allow_saving(options: Any) -> None:
    """The runtime cannot save fused nodes, and does not tell a provider that it is about to save."""
    if options is not None and options.optimized_model_filepath and options.has_providers():
        try:
            options.get_session_config_entry(_FUSION_KEY)
        except RuntimeError:  # the user has not set it
            options.add_session_config_entry(_FUSION_KEY, "0")


@functools.cache
def offer_packed_schemas(session_class: Any, library: str) -> None:
    """`session_class` is `onnxruntime.InferenceSession`. Sessions that open without this are not affected."""
    create = session_class._create_inference_session

    @functools.wraps(create)
    def create_with_schemas_if_needed(session: Any, *arguments: Any, **keywords: Any) -> Any:
        _allow_saving(session._sess_options)
        try:
            return create(session, *arguments, **keywords)
        except Exception as error:  # the runtime's exceptions share no other base
            options, message = session._sess_options, str(error)
            has_plugin = options is not None and options.has_providers()
            if not (has_plugin and _PACKED.search(message) and _INVALID_MODEL.search(message)):
                raise
        options.register_custom_ops_library(library)
        return create(session, *arguments, **keywords)

    session_class._create_inference_session = create_with_schemas_if_needed
