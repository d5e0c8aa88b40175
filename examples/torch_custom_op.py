"""A fused `relu(a @ b)` as a PyTorch operator with a backward pass, under torch.compile(fullgraph=True).

    python examples/torch_custom_op.py

It runs on the GPU if there is one, and otherwise on CPU tensors in the simulator.
"""

import torch

import tmajit as tj
from tmajit.backends import cuda


@tj.kernel
def matmul(a, b, c, *, relu=False, BM=128, BN=128, BK=64):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN), tj.float32)
        for k in range(0, a.shape[1], BK):
            acc = tj.dot(tj.load(a, (m, k), (BM, BK)), tj.load(b, (k, n), (BK, BN)), acc)
        tj.store(c, (m, n), tj.maximum(acc, 0) if relu else acc)


def new_product(a, b):
    return a.new_empty(a.shape[0], b.shape[1])


product = tj.torch_op("example::product", matmul, outputs={"c": new_product})
relu_product = tj.torch_op("example::relu_product", matmul, outputs={"c": new_product}, relu=True)


def save_for_backward(ctx, inputs, output):
    ctx.save_for_backward(*inputs, output)


def backward(ctx, grad):
    a, b, output = ctx.saved_tensors
    grad = grad * (output > 0)
    return product(grad, b.T), product(a.T, grad)  # the transposes are views: nothing is copied


relu_product.register_autograd(backward, setup_context=save_for_backward)


def main():
    device = "cuda" if torch.cuda.is_available() and cuda.available() else "cpu"
    torch.manual_seed(0)
    a = torch.randn(96, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    b = torch.randn(64, 80, dtype=torch.bfloat16, device=device, requires_grad=True)
    weights = torch.randn(96, 80, device=device)

    # Inductor would need a C++ compiler for the operators around ours on the CPU.
    @torch.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    def loss(a, b):
        return (relu_product(a, b) * weights).sum()

    ours = torch.autograd.grad(loss(a, b), (a, b))
    expected = torch.autograd.grad((torch.relu(a @ b) * weights).sum(), (a, b))
    torch.testing.assert_close(ours, expected, rtol=2e-2, atol=2e-2)
    print(f"The gradients match PyTorch's on {device}.")


if __name__ == "__main__":
    main()
