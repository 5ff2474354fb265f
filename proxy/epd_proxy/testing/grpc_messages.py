"""The part of vLLM's gRPC messages that simulated workers use. A test client can use them too."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2

_PACKAGE = "epd_proxy.testing"
# Each field is "number name type". A * after the type means repeated.
_FIELDS = {
    "TokenIds": "1 ids uint32*",
    "Sampling": "1 num_sequences uint32, 5 seed int64",
    "Stopping": "1 max_new_tokens uint32, 2 min_new_tokens uint32, 3 stop_token_ids uint32*, "
    "4 stop_strings string*, 6 ignore_eos bool",
    "ResponseOptions": "1 prompt_token_ids bool, 2 prompt_logprobs bool, 5 output_token_ids bool, "
    "9 prompt_media bool",
    "Kv": "1 bypass_prefix_cache bool, 2 cache_salt string, "
    "3 kv_transfer_params Struct, 4 ec_transfer_params Struct, "
    "5 kv_transfer_params_json string, 6 ec_transfer_params_json string",
    "Features": "1 kwargs bytes, 2 identifier string, 3 offset uint64, 4 length uint64",
    "MediaItem": "1 modality int32, 2 url string, 3 data_uri string, 4 raw_bytes bytes, "
    "5 mime_type string, 6 uuid string, 7 features Features",
    "GenerateRequest": "1 request_id string, 2 model string, 3 text string, 4 token_ids TokenIds, "
    "5 temperature float, 6 sampling Sampling, 8 stopping Stopping, 9 response ResponseOptions, "
    "10 kv Kv, 13 session_id string, 14 media MediaItem*, 19 media_io_kwargs Struct, "
    "21 extra_args_json string",
    "PromptInfo": "1 num_prompt_tokens uint32, 2 token_ids uint32*, 8 media MediaItem*",
    "FinishInfo": "1 num_output_tokens uint32, 2 finish_reason int32, 6 kv_transfer_params Struct, "
    "8 ec_transfer_params Struct, 11 kv_transfer_params_json string, "
    "12 ec_transfer_params_json string",
    "Output": "2 text string, 3 num_tokens uint32, 4 token_ids uint32*, 8 finish_info FinishInfo",
    "GenerateResponse": "1 prompt_info PromptInfo, 2 outputs Output",
}


def _compile() -> Any:
    imports = [struct_pb2.DESCRIPTOR.name]
    # The file is proto2, which can tell an unset field from a default one without a oneof.
    file: Any = descriptor_pb2.FileDescriptorProto(
        name="epd_proxy/testing.proto", package=_PACKAGE, dependency=imports
    )
    for message_name, fields in _FIELDS.items():
        message = file.message_type.add(name=message_name)
        for number, name, kind in map(str.split, fields.split(",")):
            field = message.field.add(name=name, number=int(number), label="LABEL_OPTIONAL")
            if kind.endswith("*"):
                field.label, kind = field.LABEL_REPEATED, kind[:-1]
            if kind.islower():
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            else:
                field.type_name = ".google.protobuf.Struct" if kind == "Struct" else kind
    return descriptor_pool.Default().AddSerializedFile(file.SerializeToString())


_TYPES = _compile().message_types_by_name
GenerateRequest: Any = message_factory.GetMessageClass(_TYPES["GenerateRequest"])
GenerateResponse: Any = message_factory.GetMessageClass(_TYPES["GenerateResponse"])
