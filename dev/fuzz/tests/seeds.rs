//! Keeps the targets working between runs of the fuzzer.

#[test]
fn every_seed_reaches_the_properties_of_its_target_and_meets_them() {
    for target in gpukit_fuzz::targets() {
        let seeds = (target.seeds)();
        assert!(!seeds.is_empty(), "{} has no seed", target.name);
        for seed in seeds {
            println!("{}: {}", target.name, seed.escape_ascii());
            assert!((target.check)(&seed), "that seed is refused");
        }
    }
}
