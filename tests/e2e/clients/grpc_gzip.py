"""Calls test.Echo with gzip, and prints the answer or the error. Arguments: METHOD, then TEXT."""

import sys

import grpc
from google.protobuf.wrappers_pb2 import StringValue

method, text = sys.argv[1:]
credentials = grpc.ssl_channel_credentials()
with grpc.secure_channel("rpc.corp.test", credentials, None, grpc.Compression.Gzip) as channel:
    call = channel.unary_unary(
        f"/test.Echo/{method}", StringValue.SerializeToString, StringValue.FromString
    )
    try:
        print(call(StringValue(value=text)).value)
    except grpc.RpcError as error:
        print(error)
