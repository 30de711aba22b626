"""The few fields of Reverb's protobuf messages that we read. Reverb's own schema imports TensorFlow."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_SCHEMA = {
    "Calls": {"completed": (2, "int64")},
    "Limiter": {"inserts": (5, "Calls"), "samples": (6, "Calls")},
    "TableInfo": {"limiter": (5, "Limiter"), "size": (7, "int64"), "name": (8, "string")},
    "Tensor": {"content": (4, "bytes")},
    "Data": {"tensor": (1, "Tensor")},
    "Chunk": {"key": (1, "uint64"), "data": (5, "Data")},
    "Slice": {"chunk_key": (1, "uint64")},
    "Column": {"slice": (1, "Slice")},
    "Trajectory": {"column": (1, "Column")},
    "Time": {"seconds": (1, "int64"), "nanos": (2, "int32")},
    "Item": {
        "table": (2, "string"),
        "priority": (5, "double"),
        "inserted_at": (7, "Time"),
        "trajectory": (8, "Trajectory"),
    },
}


def _classes(*names: str) -> list[Any]:
    kinds: Any = descriptor_pb2.FieldDescriptorProto
    file, pool = descriptor_pb2.FileDescriptorProto(name="reverb.proto"), descriptor_pool.DescriptorPool()
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            field = message.field.add(name=name, number=number, label=kinds.LABEL_OPTIONAL)
            if kind in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool.Add(file)
    factory: Any = message_factory  # Its interface changed in protobuf 4.
    build = getattr(factory, "GetMessageClass", None) or factory.MessageFactory(pool).GetPrototype
    return [build(pool.FindMessageTypeByName(name)) for name in names]


TableInfo, Chunk, Item = _classes("TableInfo", "Chunk", "Item")
