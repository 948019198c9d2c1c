//! Tests of editing Kubernetes manifests.

use super::*;

fn sidecar() -> Sidecar {
    Sidecar {
        image: "gateway:1".into(),
        config_map: "keystile-policy".into(),
        policy: None,
        secret: "keystile-secrets".into(),
        inbound_ports: vec![8080],
        has_ipv6: true,
        variables: vec![
            ("HTTPS_PROXY".into(), "http://127.0.0.1:3128".into()),
            ("ON".into(), "yes".into()),
        ],
        placeholders: vec!["API_KEY".into()],
    }
}

fn pod(spec: &str) -> String {
    format!("apiVersion: v1\nkind: Pod\nmetadata:\n  name: a\nspec:\n{spec}")
}

fn is_subsequence(part: &str, whole: &str) -> bool {
    let mut whole = whole.chars();
    part.chars().all(|c| whole.any(|other| other == c))
}

#[test]
fn every_way_of_writing_a_pod_is_only_added_to() {
    let specs = [
        "  containers:\n  - name: a   # the agent\n    image: b",
        "  containers:\n    - name: a\n      env:\n      volumeMounts: []\n      securityContext: {}\n\n  # the end\n",
        "  initContainers:\n  # first\n  - name: i\n  containers:\n  - name: a\n    args:\n    - |\n      echo é\n\n  volumes:\n  - name: v\n    secret:\n      defaultMode: 0440\n",
        "  initContainers:\n    - { name: i, env: [{ name: A, value: 'b' },], } # x\n  containers: [{name: a}]\n",
        "  initContainers: [ # none ]\n   {name: i}\n   ]\n  containers:\n    -\n      name: a\n      command: >-\n        one\n        two\n",
        "  containers:\n  - name: a\n    securityContext: &same\n      runAsUser: 5\n  - name: b\n    securityContext: *same\n",
        "  volumes:\n  containers:\n  - name: a\n    readinessProbe: { tcpSocket: { port: web } }\n    ports: [{ name: web, containerPort: 8080 }]\n    tty:\n",
    ];
    let json = r#"{"apiVersion": "v1", "kind": "List", "items": [{"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "a"}]}}]}"#;
    let other = "---\n# kept\nkind: Job\napiVersion: example.test/v1\nspec: { on: yes }\n---\n";
    let pods = specs.map(pod).into_iter();
    let variants = pods.flat_map(|it| {
        [
            it.replace('\n', "\r\n"),
            format!("{other}{it}\n{other}"),
            it,
        ]
    });
    for text in variants.chain([json.to_owned()]) {
        let once = inject(&text, &sidecar()).unwrap_or_else(|why| panic!("{text}\n{why:#}"));
        assert!(is_subsequence(&text, &once), "{once}");
        assert_eq!(once.matches("gateway:1").count(), 3, "{once}");
        assert_eq!(inject(&once, &sidecar()).unwrap(), once);
        assert!(!once.contains("value: yes"), "{once}");
    }
    serde_json::from_str::<Value>(&inject(json, &sidecar()).unwrap()).unwrap();
}

#[test]
fn a_container_never_takes_its_uid_from_its_image() {
    let spec = "  containers: [{ name: a }, { name: b, securityContext: { runAsUser: 0 } }]\n";
    let injected = inject(&pod(spec), &sidecar()).unwrap();
    let pod = &Manifest::parse(&injected).unwrap().values()[0];
    let uid = |n: usize| &pod["spec"]["containers"][n]["securityContext"]["runAsUser"];
    assert!(uid(0) == 1000 && uid(1) == 0, "{injected}");
}

#[test]
fn a_second_pass_can_change_the_image() {
    let once = inject(&pod("  containers:\n  - name: a\n"), &sidecar()).unwrap();
    let newer = Sidecar {
        image: "gateway:2".into(),
        ..sidecar()
    };
    let twice = inject(&once, &newer).unwrap();
    assert_eq!(
        (
            twice.matches("gateway:1").count(),
            twice.matches("gateway:2").count()
        ),
        (0, 3)
    );
}

#[test]
fn a_pod_that_could_go_round_the_gateway_is_refused() {
    let container = |keys: &str| format!("  containers: [{{ name: a, {keys} }}]\n");
    let security = |keys: &str| container(&format!("securityContext: {{ {keys} }}"));
    let secret = "  volumes: [{ name: v, secret: { secretName: keystile-secrets } }]\n";
    for (spec, words) in [
        (container("") + "  hostNetwork: yes\n", "hostNetwork"),
        (
            container("") + "  shareProcessNamespace: true\n",
            "shareProcessNamespace",
        ),
        (
            container("") + "  securityContext: { runAsUser: 31280 }\n",
            "other than 31280",
        ),
        (security("runAsUser: 0x7A30"), "other than 31280"),
        (security("privileged: true"), "privileged"),
        (security("capabilities: { add: [SETUID] }"), "SETUID"),
        (
            container("volumeMounts: [{ name: v }]") + secret,
            "gateway's secrets",
        ),
        (
            container("envFrom: [{ secretRef: { name: keystile-secrets } }]"),
            "gateway's secrets",
        ),
        (
            container("env: [{ name: API_KEY, valueFrom: {} }]"),
            "the real key",
        ),
        (
            container("livenessProbe: { httpGet: { port: 81 } }"),
            "--inbound-port 81",
        ),
        (
            container("") + "  initContainers: [{ name: keystile-gateway }]\n",
            "sidecar's names",
        ),
        (
            container("env: [{ name: API_KEY, value: real }]"),
            "the real key",
        ),
        (
            container("") + "  volumes: [{ name: v, hostPath: { path: / } }]\n",
            "hostPath",
        ),
        (container("name: b"), "repeated"),
        (container("env: 5"), "`env` must be a list"),
        ("  containers: [".into(), "not valid YAML"),
    ] {
        let why = format!("{:#}", inject(&pod(&spec), &sidecar()).unwrap_err());
        assert!(why.contains(words), "{spec}: {why}");
    }
    assert!(inject("kind: Service\n", &sidecar()).is_err());
}

#[test]
fn the_resources_of_agent_sandbox_get_the_sidecar() {
    for (group, kind) in [
        ("agents", "Sandbox"),
        ("extensions.agents", "SandboxTemplate"),
    ] {
        let manifest = format!(
            "apiVersion: {group}.x-k8s.io/v1alpha1\nkind: {kind}\nspec:\n  podTemplate:\n    spec:\n      containers:\n      - name: a\n"
        );
        let injected = inject(&manifest, &sidecar()).unwrap();
        assert!(is_subsequence(&manifest, &injected));
        assert!(
            injected.contains("      initContainers:") && injected.contains("keystile-gateway")
        );
    }
}
