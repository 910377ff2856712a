def run(*a):
    raise NotImplementedError


run_many = is_capturing = run
