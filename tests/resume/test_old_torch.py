"""What older torch does differently. `make test-old-torch` runs these on 2.4."""


def test_values_that_weights_only_refused_before_torch_2_5_are_restored(script):
    script("""
        seen, raw, buffer, turn, large = set(), b"", bytearray(), 1j, 1
        for index in range(12):
            step(model, optimizer, X, Y)
            seen.add(index); buffer.append(index + 200)
            raw, turn, large = raw + bytes([index + 200]), turn * 1j, large * 7**500
        report(model, sorted(seen), raw, buffer, turn, large % 1001)
    """).assert_resumes_exactly(5)


def test_a_dtensor_that_the_loop_makes_is_restored(script):
    job = script("""
        from torch.distributed._tensor import Shard, distribute_tensor, init_device_mesh
        torch.distributed.init_process_group("gloo")
        total = distribute_tensor(torch.arange(6.0), init_device_mesh("cpu", (2,)), [Shard(0)])
        history = []
        for index in range(12):
            total = total + step(model, optimizer, X, Y)
            history.append(total)
        report(model, [each.to_local() for each in history])
    """)
    job.ranks = 2
    job.assert_resumes_exactly(5)
