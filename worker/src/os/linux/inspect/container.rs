//! Resolves a process's container from the host's files, without querying a container engine.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::root::{ProcessRoot, open_regular_file};
use crate::os::Container;

pub struct ContainerResolver {
    docker_directory: PathBuf,
    pod_containers: HashMap<String, Container>,
}

impl ContainerResolver {
    pub fn read() -> Self {
        // This path is the host's root even if the worker's container shares the host's PID
        // namespace.
        let init_root = Path::new("/proc/1/root/");
        Self::from_root(if init_root.exists() { init_root } else { Path::new("/") })
    }

    fn from_root(root: &Path) -> Self {
        let config = read_json(&root.join("etc/docker/daemon.json"));
        let docker_root = config["data-root"].as_str().unwrap_or("/var/lib/docker");
        let logs = fs::read_dir(root.join("var/log/containers")).into_iter().flatten().flatten();
        let pod_containers = logs.filter_map(|log| parse_log_name(log.file_name().to_str()?));
        Self {
            docker_directory: root.join(docker_root.trim_start_matches('/')).join("containers"),
            pod_containers: pod_containers
                .map(|container| (container.id.clone(), container))
                .collect(),
        }
    }

    pub fn find_by_pid(&self, pid: u32) -> Option<Container> {
        self.find_by_cgroups(&fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?)
    }

    /// Opens the file in which the kubelet or Docker stores the container's output.
    pub(super) fn open_log(&self, container: &Container) -> io::Result<File> {
        let Container { id, name: Some(name), pod: Some(pod), namespace: Some(namespace) } =
            container
        else {
            let id = &container.id;
            return File::open(self.docker_directory.join(format!("{id}/{id}-json.log")));
        };
        // This is a symlink to an absolute path on the host.
        let path = format!("/var/log/containers/{pod}_{namespace}_{name}-{id}.log");
        open_regular_file(&ProcessRoot::from_pid(1)?.resolve_path(path.as_ref())?)
    }

    fn find_by_cgroups(&self, cgroups: &str) -> Option<Container> {
        // Podman's and CRI-O's monitors are named after the container, but run outside it.
        let components =
            cgroups.split(['/', '\n']).filter(|component| !component.contains("conmon"));
        let mut tokens = components.flat_map(|component| component.split(['-', '.', ':']));
        // Containers can be nested, so the last id is the innermost container.
        let id = tokens.rfind(|token| {
            token.len() == 64 && token.bytes().all(|byte| byte.is_ascii_hexdigit())
        })?;
        Some(self.pod_containers.get(id).cloned().unwrap_or_else(|| {
            let config = read_json(&self.docker_directory.join(id).join("config.v2.json"));
            let name = config["Name"].as_str().map(|name| name.trim_start_matches('/').to_owned());
            Container { id: id.to_owned(), name, ..Container::default() }
        }))
    }
}

/// With any engine, the kubelet links each container's log as `POD_NAMESPACE_NAME-ID.log`.
fn parse_log_name(file_name: &str) -> Option<Container> {
    let (names, id) = file_name.strip_suffix(".log")?.rsplit_once('-')?;
    let mut names = names.split('_').map(String::from);
    Some(Container {
        id: id.to_owned(),
        pod: names.next(),
        namespace: names.next(),
        name: names.next(),
    })
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap_or_default()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containers_are_named_from_the_files_of_the_kubelet_and_of_docker() {
        let (pod_container_id, docker_container_id) = ("a1".repeat(32), "b2".repeat(32));
        let root = tempfile::tempdir().unwrap();
        let write_file = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write_file(
            &format!("var/log/containers/shop-7d9f_prod_web-api-{pod_container_id}.log"),
            "",
        );
        write_file("etc/docker/daemon.json", r#"{"data-root": "/data"}"#);
        write_file(
            &format!("data/containers/{docker_container_id}/config.v2.json"),
            r#"{"Name": "/cart"}"#,
        );
        let containers = ContainerResolver::from_root(root.path());
        let names = |cgroups: String| {
            let container = containers.find_by_cgroups(&cgroups)?;
            Some(
                [container.name, container.pod, container.namespace]
                    .map(Option::unwrap_or_default)
                    .join(" "),
            )
        };

        let pod = Some("web-api shop-7d9f prod".to_owned());
        assert_eq!(
            names(format!("0::/kubepods.slice/cri-containerd-{pod_container_id}.scope\n")),
            pod
        );
        assert_eq!(
            names(format!(
                "4:memory:/docker/{docker_container_id}/kubepods/pod1/{pod_container_id}\n"
            )),
            pod
        );
        assert_eq!(
            names(format!("0::/../docker-{docker_container_id}.scope\n")).unwrap().trim(),
            "cart"
        );
        assert_eq!(
            names(format!("0::/kubepods.slice/crio-conmon-{pod_container_id}.scope\n")),
            None
        );
        assert_eq!(names("0::/system.slice/shop.service\n".into()), None);
    }
}
