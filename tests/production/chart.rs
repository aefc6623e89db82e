//! Tests the rendered Helm chart. `scripts/check-helm` installs the chart and runs its pods.

use fleetcap_test_support::{Cli, Sandbox, find_cached_path, write_file};

fn build_helm_command(sandbox: &Sandbox, arguments: &str) -> Option<Cli> {
    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/fleetcap");
    Some(sandbox.build_program_cli(find_cached_path("helm/bin/helm")?, arguments).arg(chart))
}

/// Renders the release `test` with `values`, which is YAML. Returns `None` if Helm is not installed.
fn render_chart(values: &str) -> Option<Manifests> {
    let sandbox = Sandbox::new();
    write_file(sandbox.path("values.yaml"), values);
    let command = build_helm_command(&sandbox, "template test -f values.yaml")?;
    Some(Manifests(command.assert_success().stdout))
}

struct Manifests(String);

impl Manifests {
    fn find_resource(&self, kind: &str, name: &str) -> Option<&str> {
        let (kind_line, name_line) = (format!("\nkind: {kind}\n"), format!("\n  name: {name}\n"));
        self.0
            .split("---\n")
            .find(|document| document.contains(&kind_line) && document.contains(&name_line))
    }

    #[track_caller]
    fn assert_contains(&self, kind: &str, name: &str, fragments: &[&str]) {
        let Some(resource) = self.find_resource(kind, name) else {
            panic!("{kind} {name} is not in:\n{}", self.0)
        };
        for fragment in fragments {
            assert!(resource.contains(fragment), "`{fragment}` is not in:\n{resource}");
        }
    }
}

const WORKLOADS: [(&str, &str); 3] =
    [("StatefulSet", "controller"), ("DaemonSet", "worker"), ("Deployment", "redis")];

#[test]
fn chart_renders_with_defaults_and_crate_version() {
    let sandbox = Sandbox::new();
    let Some(lint) = build_helm_command(&sandbox, "lint --strict") else { return };
    lint.assert_success();
    let image = format!(r#"image: "fleetcap:{}""#, env!("CARGO_PKG_VERSION"));
    build_helm_command(&sandbox, "template")
        .unwrap()
        .assert_success()
        .assert_output_contains(&["kind: DaemonSet", &image]);
}

#[test]
fn invalid_values_are_rejected_by_name() {
    let sandbox = Sandbox::new();
    for (value, expected_fragment) in [
        ("worker.hostPth=/x", "hostPth"),
        ("controller.replicas=2", "controller.databaseSecret"),
        ("image.digest=latest", "digest"),
        ("fullnameOverride=Upper", "fullnameOverride"),
        ("controller.serviceAccount.create=false", "controller.serviceAccount.name"),
        ("ingress.enabled=true", "ingress.hosts"),
        (
            "ingress.enabled=true,ingress.hosts[0].host=a.test,controller.publicUrl=https://a.test",
            "ingress.passthrough",
        ),
        ("networkPolicy.enabled=true,controller.service.type=NodePort", "networkPolicy.apiFrom"),
        ("networkPolicy.enabled=true,monitoring.serviceMonitor=true", "networkPolicy.metricsFrom"),
    ] {
        let Some(render) = build_helm_command(&sandbox, &format!("template --set {value}")) else {
            return;
        };
        render.assert_exit_code(1).assert_output_contains(&[expected_fragment]);
    }
}

#[test]
fn rendered_config_files_load() {
    let sandbox = Sandbox::new();
    let values = "
        controller: {tlsSecret: tls, settings: {apm_off_cap: 5, retention: {max_age: 7d}}}
        redis: {urlSecret: redis, caSecret: redis}
        worker: {settings: {labels: {k8s.io/pool: web}, allow: [tcpdump]}}";
    write_file(sandbox.path("values.yaml"), values);
    let Some(render) = build_helm_command(&sandbox, "template -f values.yaml") else { return };
    let rendered = render.assert_success().stdout;
    let extract_config_file = |name: &str| {
        let line = rendered.lines().find_map(|line| line.trim().strip_prefix(name)).unwrap();
        write_file(sandbox.path(name), serde_json::from_str::<String>(&line[1..]).unwrap());
        sandbox.path(name)
    };
    let controller =
        fleetcap_controller::Settings::load(Some(&extract_config_file("controller.toml"))).unwrap();
    assert!(controller.apm_off_cap == Some(5) && controller.tls.is_some());
    let worker =
        fleetcap_worker::Settings::load(Some(&extract_config_file("worker.toml"))).unwrap();
    assert_eq!(worker.labels["k8s.io/pool"], "web");
}

/// A selector is immutable, and a renamed StatefulSet or Service loses the database or the workers.
#[test]
fn default_names_and_selectors_are_stable() {
    // `helm upgrade --reuse-values` omits the values that the installed chart does not have.
    let first_release_values = "
        {ingress: null, networkPolicy: null, commonLabels: null, podLabels: null,
         podAnnotations: null, imagePullSecrets: null, nameOverride: null,
         controller: {serviceAccount: null, podLabels: null, securityContext: null},
         worker: {serviceAccount: null}, redis: {serviceAccount: null}}";
    for values in ["{}", first_release_values] {
        let Some(manifests) = render_chart(values) else { return };
        for (kind, component) in WORKLOADS {
            let name = format!("test-fleetcap-{component}");
            let selector = [
                "    matchLabels:",
                r#"app.kubernetes.io/name: "fleetcap""#,
                r#"app.kubernetes.io/instance: "test""#,
                &format!("app.kubernetes.io/component: {component}"),
            ]
            .join("\n      ");
            let next_key = if component == "worker" { "updateStrategy" } else { "template" };
            manifests.assert_contains(kind, &name, &[&format!("{selector}\n  {next_key}:")]);
            manifests.assert_contains("ServiceAccount", &name, &[]);
        }
        manifests.assert_contains("Service", "test-fleetcap-controller", &["port: 7400"]);
        manifests.assert_contains("Secret", "test-fleetcap-join", &[]);
        manifests.assert_contains("Secret", "test-fleetcap-redis", &[]);
        assert!(!manifests.0.contains("networking.k8s.io"));
    }
}

#[test]
fn name_overrides_apply_to_resources_and_references() {
    let Some(manifests) = render_chart("nameOverride: capture") else { return };
    let name_label = r#"app.kubernetes.io/name: "capture""#;
    manifests.assert_contains("DaemonSet", "test-capture-worker", &[name_label]);

    let manifests = render_chart("fullnameOverride: capture").unwrap();
    manifests.assert_contains("StatefulSet", "capture-controller", &["@capture-redis."]);
    assert!(!manifests.0.contains("test-fleetcap"), "{}", manifests.0);
}

#[test]
fn image_and_metadata_values_apply_to_pods() {
    let digest = format!("sha256:{}", "a".repeat(64));
    let values = format!(
        "
        image: {{tag: unused, digest: '{digest}', pullSecrets: [{{name: old}}]}}
        imagePullSecrets: [{{name: new}}]
        commonLabels: {{team: sre}}
        podLabels: {{tier: shared, app.kubernetes.io/component: ignored}}
        podAnnotations: {{mesh: disabled}}
        worker: {{podLabels: {{tier: node}}}}"
    );
    let Some(manifests) = render_chart(&values) else { return };
    for (kind, component) in WORKLOADS {
        let tier = if component == "worker" { "node" } else { "shared" };
        let fragments = [
            r#"imagePullSecrets: [{"name":"new"},{"name":"old"}]"#,
            "team: sre",
            r#""mesh":"disabled""#,
            &format!(r#""team":"sre","tier":"{tier}""#),
            &format!(r#""app.kubernetes.io/component":"{component}""#),
        ];
        manifests.assert_contains(kind, &format!("test-fleetcap-{component}"), &fragments);
    }
    // The controller, its sidecar and the worker.
    assert_eq!(manifests.0.matches(&format!(r#"image: "fleetcap@{digest}""#)).count(), 3);
}

#[test]
fn service_accounts_can_be_external_or_annotated() {
    let values = "
        controller: {serviceAccount: {create: false, name: external}}
        worker: {serviceAccount: {name: tracer, annotations: {role: tracing}}}";
    let Some(manifests) = render_chart(values) else { return };
    let account_name = r#"serviceAccountName: "external""#;
    manifests.assert_contains("StatefulSet", "test-fleetcap-controller", &[account_name]);
    manifests.assert_contains("RoleBinding", "test-fleetcap-join", &[r#"name: "external""#]);
    assert_eq!(manifests.find_resource("ServiceAccount", "external"), None);
    let account_name = r#"serviceAccountName: "tracer""#;
    manifests.assert_contains("DaemonSet", "test-fleetcap-worker", &[account_name]);
    manifests.assert_contains("ServiceAccount", "tracer", &["role: tracing"]);
}

#[test]
fn ingress_uses_https_backend_or_passthrough() {
    let name = "test-fleetcap-controller";
    let values = "
        ingress:
          enabled: true
          hosts: [{host: a.test}]
          annotations: {nginx.ingress.kubernetes.io/proxy-read-timeout: '900'}";
    let Some(manifests) = render_chart(values) else { return };
    let annotations =
        ["backend-protocol: HTTPS", r#"proxy-body-size: "0""#, r#"proxy-read-timeout: "900""#];
    manifests.assert_contains("Ingress", name, &annotations);
    let public_url = r#"public_url = \"https://test-fleetcap-controller."#;
    manifests.assert_contains("ConfigMap", name, &[public_url]);

    let values = "
        controller: {publicUrl: 'https://a.test', settings: {other_names: [c.test]}}
        ingress: {enabled: true, passthrough: true, hosts: [{host: a.test}, {host: b.test}]}";
    let manifests = render_chart(values).unwrap();
    manifests.assert_contains("Ingress", name, &[r#"ssl-passthrough: "true""#]);
    manifests.assert_contains("ConfigMap", name, &[r#"\"b.test\""#, r#"\"c.test\""#]);
}

#[test]
fn network_policies_allow_only_listed_peers() {
    let Some(manifests) = render_chart("networkPolicy: {enabled: true}") else { return };
    let client_labels = [
        r#""app.kubernetes.io/component":"controller""#,
        r#""app.kubernetes.io/component":"worker""#,
    ];
    manifests.assert_contains("NetworkPolicy", "test-fleetcap-controller", &client_labels);
    manifests.assert_contains("NetworkPolicy", "test-fleetcap-redis", &client_labels);
    let worker_policy = manifests.find_resource("NetworkPolicy", "test-fleetcap-worker").unwrap();
    assert!(!worker_policy.contains("ports") && !worker_policy.contains("Egress"));

    let values = "
        redis: {urlSecret: redis}
        networkPolicy:
          enabled: true
          apiFrom: [{ipBlock: {cidr: 10.1.0.0/16}}]
          metricsFrom: [{ipBlock: {cidr: 10.2.0.0/16}}]
          egress: [{ports: [{port: 6443}]}]";
    let manifests = render_chart(values).unwrap();
    let fragments = ["10.1.0.0/16", "port: 7401", "[Ingress, Egress]", "port: 53", "6443"];
    manifests.assert_contains("NetworkPolicy", "test-fleetcap-controller", &fragments);
    let fragments = ["10.2.0.0/16", "port: 7402", "port: 7400", "6443"];
    manifests.assert_contains("NetworkPolicy", "test-fleetcap-worker", &fragments);
    assert_eq!(manifests.find_resource("NetworkPolicy", "test-fleetcap-redis"), None);
}
