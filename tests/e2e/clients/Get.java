import java.net.HttpURLConnection;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;

/** Get.java HttpClient|HttpURLConnection URL: prints the response's body, then its status. */
public class Get {
    public static void main(String[] args) throws Exception {
        var url = URI.create(args[1]);
        var authorization = "Bearer " + System.getenv("API_KEY");
        if (args[0].equals("HttpClient")) {
            var request = HttpRequest.newBuilder(url).header("Authorization", authorization).build();
            var response = HttpClient.newHttpClient().send(request, BodyHandlers.ofString());
            System.out.println(response.body() + "\n" + response.statusCode());
        } else {
            var connection = (HttpURLConnection) url.toURL().openConnection();
            connection.setRequestProperty("Authorization", authorization);
            var status = connection.getResponseCode();
            var body = status < 400 ? connection.getInputStream() : connection.getErrorStream();
            System.out.println(new String(body.readAllBytes()) + "\n" + status);
        }
    }
}
