"""The floor for an add over gRPC: a bare grpcio server, with Triton's own generated classes."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc


class Add(service_pb2_grpc.GRPCInferenceServiceServicer):
    def ModelInfer(self, request, context):
        a, b = (np.frombuffer(each, np.float32) for each in request.raw_input_contents)
        reply = service_pb2.ModelInferResponse(model_name=request.model_name, model_version="1")
        reply.outputs.add(name="out", datatype="FP32", shape=a.shape)
        reply.raw_output_contents.append((a + b).tobytes())
        return reply


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(), options=[("grpc.max_receive_message_length", -1)])
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Add(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    server.wait_for_termination()
