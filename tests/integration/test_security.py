"""SASL over TLS, against a real broker of its own."""

import base64
import inspect
import json
import time
from contextlib import closing

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

import tailbox
from lab.servers import start_temporary_stack
from support import PipelineFixture, insert_applied_row
from tailbox_cli.stack.state import find_free_port

MODULES = "org.apache.kafka.common.security"


def unsigned_token(_):
    expires = time.time() + 600
    parts = ({"alg": "none"}, {"sub": "app", "iat": time.time(), "exp": expires})
    return "".join(base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") + "." for p in parts), expires


@pytest.mark.native
def test_sasl_over_tls_and_an_oauth_callback(tmp_path):
    authority, port = trustme.CA(), find_free_port()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pkcs8 = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "broker.pem").write_bytes(pkcs8 + certificate.cert_chain_pems[0].bytes())

    def secure(stack):
        stack.broker_overrides = {
            "listeners": f"{{}},SECURE://127.0.0.1:{port}",
            "advertised.listeners": f"{{}},SECURE://127.0.0.1:{port}",
            "listener.security.protocol.map": "{},SECURE:SASL_SSL",
            "listener.name.secure.ssl.keystore.type": "PEM",
            "listener.name.secure.ssl.keystore.location": str(tmp_path / "broker.pem"),
            "listener.name.secure.sasl.enabled.mechanisms": "PLAIN,OAUTHBEARER",
            "listener.name.secure.plain.sasl.jaas.config": (
                f'{MODULES}.plain.PlainLoginModule required user_app="s3cret";'
            ),
            "listener.name.secure.oauthbearer.sasl.jaas.config": (
                f'{MODULES}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
            ),
        }

    with (
        start_temporary_stack(with_connect=False, prepare=secure) as stack,
        closing(PipelineFixture(stack, tmp_path)) as pipeline,
    ):
        pipeline.values |= {
            "TAILBOX_KAFKA_BOOTSTRAP_SERVERS": f"127.0.0.1:{port}",
            "TAILBOX_KAFKA_SECURITY_PROTOCOL": "SASL_SSL",
            "TAILBOX_KAFKA_SSL_CA_LOCATION": str(tmp_path / "ca.pem"),
            "TAILBOX_KAFKA_SASL_MECHANISM": "PLAIN",
            "TAILBOX_KAFKA_SASL_USERNAME": "app",
            "TAILBOX_KAFKA_SASL_PASSWORD": "s3cret",
        }
        pipeline.emit_steps(10)
        pipeline.run_cli("relay", "--until-idle")
        pipeline.consume()
        pipeline.run_cli("audit")
        error = pipeline.run_cli("consume", "apps.steps:consumer", expect=1, TAILBOX_KAFKA_SASL_PASSWORD="wr0ng").stderr
        assert "Authentication failed" in error and "wr0ng" not in error

        pipeline.emit_steps(10, first=10)
        pipeline.relay_once()
        consumer = tailbox.Consumer(
            "steps", aggregates=["order"], kafka={"sasl.mechanism": "OAUTHBEARER", "oauth_cb": unsigned_token}
        )
        consumer.on("Step")(insert_applied_row)
        consumer.run(until_idle=True, settings=pipeline.settings)
        pipeline.assert_once_and_in_order(20)

        (tmp_path / "tokens.py").write_text(f"import base64, json, time\n{inspect.getsource(unsigned_token)}")
        pipeline.values |= {
            "TAILBOX_KAFKA_SASL_MECHANISM": "OAUTHBEARER",
            "TAILBOX_KAFKA_OAUTH_CB": "tokens:unsigned_token",
        }
        pipeline.emit_steps(10, first=20)
        pipeline.run_cli("relay", "--until-idle")
        pipeline.consume()
        pipeline.run_cli("audit")
        pipeline.assert_once_and_in_order(30)
