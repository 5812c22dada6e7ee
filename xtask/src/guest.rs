//! Boots one of Debian's kernels under QEMU's software emulation, on this machine's files, read-only.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::tools;

/// Each kernel, and the package of Debian 12 that depends on its latest build.
pub const KERNELS: [(&str, &str); 2] =
    [("6.1", "linux-image-cloud-amd64"), ("6.12", "linux-image-6.12-cloud-amd64")];
/// In the order in which they load. A kernel may have some of them built in.
const MODULES: [&str; 7] = [
    "virtio_ring",
    "virtio",
    "virtio_pci_legacy_dev",
    "virtio_pci_modern_dev",
    "virtio_pci",
    "fuse",
    "virtiofs",
];
const INIT: &str = include_str!("../guest_init.sh");
const PASSED: &str = "guest: the command succeeded";
const PATIENCE_SECONDS: &str = "3600";

pub struct Guest {
    /// The unpacked packages. Installing QEMU could remove another version's.
    emulator: PathBuf,
    kernel: PathBuf,
}

impl Guest {
    pub fn fetch(shell: &Shell, version: &str) -> Result<Self> {
        let (_, package) = KERNELS.iter().find(|(known, _)| *known == version).context("no such kernel")?;
        let emulator = tools::unpacked(shell, "guest-emulator", || {
            let plan = cmd!(shell, "apt-get install -s --no-install-recommends qemu-system-x86").read()?;
            let missing = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
            let own =
                ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios", "busybox-static"];
            Ok(missing.chain(own).map(str::to_owned).collect())
        })?;
        let kernel = tools::unpacked(shell, &format!("guest-linux-{version}"), || {
            let relations = cmd!(shell, "apt-cache depends {package}").read()?;
            Ok(relations
                .lines()
                .filter_map(|line| Some(line.trim().strip_prefix("Depends: ")?.into()))
                .collect())
        })?;
        Ok(Self { emulator, kernel })
    }

    /// Runs `script` as the guest's root, and returns whether it succeeded and what it printed.
    pub fn run(&self, shell: &Shell, script: &str) -> Result<(bool, String)> {
        let folder = shell.create_temp_dir()?;
        let (archive, socket) = (self.initramfs(shell, folder.path(), script)?, folder.path().join("socket"));
        let libraries = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|it| self.emulator.join(it));
        let environment = &[
            format!("LD_LIBRARY_PATH={}:{}", libraries[0].display(), libraries[1].display()),
            format!("QEMU_MODULE_DIR={}/qemu", libraries[0].display()),
        ];
        let (sudo, emulator) = (tools::sudo(shell)?, &self.emulator);
        // The file server ends with its one client, and sees the files through a read-only mount.
        let serve = r#"mount --bind "${1%/*}" "${1%/*}" && mount -t tmpfs tmpfs /run && mount -o remount,bind,ro / &&
            exec "$0" --socket-path="$1" -o source=/,cache=always,sandbox=chroot"#;
        let mut server = Command::from(cmd!(
            shell,
            "env {sudo...} unshare --mount env {environment...} sh -c {serve} {emulator}/usr/lib/qemu/virtiofsd {socket}"
        ));
        let mut server = server.stderr(Stdio::null()).spawn()?;
        let deadline = Instant::now() + Duration::from_secs(20);
        while !socket.exists() {
            ensure!(server.try_wait()?.is_none() && Instant::now() < deadline, "virtiofsd did not start");
            std::thread::sleep(Duration::from_millis(20));
        }
        let image =
            find(shell, &self.kernel.join("boot"), "vmlinuz-*")?.context("the package has no kernel")?;
        let output = cmd!(
            shell,
            "env {sudo...} env {environment...} timeout {PATIENCE_SECONDS} {emulator}/usr/bin/qemu-system-x86_64
             -L {emulator}/usr/share/qemu -L {emulator}/usr/share/seabios -nic none -nographic -no-reboot -vga none
             -accel tcg -cpu qemu64 -smp 1 -m 3G -object memory-backend-memfd,id=ram,size=3G,share=on -numa node,memdev=ram
             -chardev socket,id=files,path={socket} -device vhost-user-fs-pci,chardev=files,tag=host
             -kernel {image} -initrd {archive} -append 'console=ttyS0 quiet panic=-1 psi=1'"
        );
        let output = output.stdin("").ignore_status().read()?;
        server.wait()?;
        let output = output.split_once("guest: booted").map_or(&*output, |(_, rest)| rest).replace('\r', "");
        Ok((output.contains(PASSED), output))
    }

    fn initramfs(&self, shell: &Shell, folder: &Path, script: &str) -> Result<PathBuf> {
        let (root, busybox) = (folder.join("root"), self.emulator.join("bin/busybox"));
        shell.write_file(root.join("init"), INIT)?;
        shell.write_file(root.join("script"), format!("({script}) && echo '{PASSED}'\n"))?;
        shell.copy_file(&busybox, root.join("busybox"))?;
        for (order, name) in MODULES.iter().enumerate() {
            if let Some(module) = find(shell, &self.kernel, &format!("{name}.ko"))? {
                shell.copy_file(module, root.join(format!("{order}.ko")))?;
            }
        }
        let archive = folder.join("initramfs");
        let pack = r#"cd "$1" && chmod +x init && find . | "$0" cpio -o -H newc >"$2" 2>/dev/null"#;
        cmd!(shell, "sh -c {pack} {busybox} {root} {archive}").quiet().run()?;
        Ok(archive)
    }
}

fn find(shell: &Shell, folder: &Path, name: &str) -> Result<Option<PathBuf>> {
    Ok(cmd!(shell, "find {folder} -name {name}").read()?.lines().next().map(PathBuf::from))
}
