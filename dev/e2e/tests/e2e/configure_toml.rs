//! `nvidia-ctk config`.

use gpukit_e2e::{Sandbox, read, sandboxed, sh, write};

#[test]
fn config_sets_keys_and_keeps_the_rest() {
    sandboxed(Sandbox::plain(), || {
        let path = "/etc/nvidia-container-runtime/config.toml";
        let config = |flags: &str| sh(&format!("nvidia-ctk config {flags}"));
        let default = config("default").ok() + "\n";
        assert!(default.contains("\n#root = ") && default.contains("\nmode = \"auto\"\n"));
        assert_eq!(config("").stdout, default);
        config("create-default -o /run/new/default.toml").ok();
        assert_eq!(read("/run/new/default.toml"), default);
        let rootless = config("--set nvidia-container-cli.no-cgroups --in-place");
        rootless.ok();
        assert!(rootless.stderr.contains("work without no-cgroups"));
        assert_eq!(config("--set disable-require").stderr, "");
        assert_eq!(
            read(path),
            default.replace("#no-cgroups = false", "no-cgroups = true")
        );

        write(
            path,
            "# Ours.\r\nfuture = 1\r\ndisable-require = true\r\n[nvidia-container-runtime]\r\nmode = 'auto' # why\r\n",
        );
        config(
            "-i --set nvidia-container-runtime.mode=cdi --set supported-driver-capabilities=compute,utility \
             --set disable-require=nil --set nvidia-container-runtime.runtimes=a,b:c",
        )
        .ok();
        let expected = "# Ours.\r\nfuture = 1\r\nsupported-driver-capabilities = \"compute,utility\"\r\n\
                        [nvidia-container-runtime]\r\nmode = \"cdi\" # why\r\nruntimes = [\"a,b\", \"c\"]\r\n";
        assert_eq!(read(path), expected);
        let printed =
            config("--set-list-separator=+ --set nvidia-container-runtime.runtimes=a:b+c").ok();
        assert!(printed.contains(r#"runtimes = ["a:b", "c"]"#));

        for (setting, words) in [
            ("no-cgroup", "use nvidia-container-cli.no-cgroups"),
            ("disable-require=maybe", "true or false"),
            ("nvidia-container-runtime.mode", "needs a value"),
            ("nvidia-container-runtime.mode=fast", "one of \"auto\""),
        ] {
            config(&format!("-i --set {setting}")).fails(&[words]);
        }
        assert_eq!(read(path), expected);
    });
}
